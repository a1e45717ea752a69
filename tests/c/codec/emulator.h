/* Runs the kernels' own C on the CPU, where sanitizers and debuggers see it. */
#ifndef TESTS_CODEC_EMULATOR_H
#define TESTS_CODEC_EMULATOR_H

#include "codec/codec.h"
#include "codec/quant/quant.h"
#include "codec/rows.h"

/* As a launch of that kernel would. False on a system that cannot switch stacks. */
bool emulate_kernel(const char *name, const codec_batch *batch);
bool emulate_dequantize(const char *name, const quant_job *job, uint32_t blocks);
bool emulate_rows(const rows_batch *batch, uint32_t blocks);

#endif
