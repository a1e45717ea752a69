/* Waiting for a transfer, with a progress bar if standard error is a terminal. */
#ifndef CLI_PROGRESS_H
#define CLI_PROGRESS_H

#include "cli.h"

/* tl_transfer_wait for ever, or until the user asks to stop. The bar is gone when it returns. */
tl_status wait_with_progress(tl_transfer *transfer, const char *doing, tl_error *error);

#endif
