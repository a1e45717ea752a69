/* Checks a caller's description of a quantised weight. */
#pragma once

#include "codec/quant/quant.h"

/* Finds the entry in `types`, and fills the job but for its result. It looks only at types and sizes. */
tl_status quant_plan(const quant_type *types, const tl_quantized *weight, const quant_type **type, quant_job *job,
                     tl_error *error);

/* Then checks the addresses, and gives the job its result. */
tl_status quant_aim(const tl_quantized *weight, quant_job *job, tl_dtype to, void *out, tl_error *error);

/* The blocks of threads that the job's kernel takes. */
uint32_t quant_grid(const quant_type *type, const quant_job *job);
