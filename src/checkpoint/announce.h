/* Tells the prefetcher of `tensorlift run` (launch/prefetch.c) which files the program opens. */
#pragma once

#include "storage/storage.h"

/* Holds the prefetcher's address. */
#define PREFETCH_PIPE_VARIABLE "TENSORLIFT_PREFETCH_PIPE"

/* A smaller file loads in about a millisecond. */
enum { MIN_PREFETCH_BYTES = 1 << 20 };

/* Never blocks. URLs are left out, and NULL is accepted. */
void announce_open(const storage_file *file);
