/* Runs the kernels' own C on the CPU, where sanitizers and debuggers see it. */
#ifndef TESTS_CODEC_EMULATOR_H
#define TESTS_CODEC_EMULATOR_H

#include "codec/codec.h"

/* As a launch of that kernel would. False on a system that cannot switch stacks. */
bool emulate_kernel(const char *name, const codec_batch *batch);

#endif
