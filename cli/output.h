/* Text for people. */
#ifndef CLI_OUTPUT_H
#define CLI_OUTPUT_H

#include <stdio.h>

#include "cli.h"

/* These escape whatever could drive a terminal, and return the number of characters printed. */
size_t print_bytes(FILE *out, const char *text, size_t size);
size_t print_text(FILE *out, const char *text);

/* Prints a table's cell, with at least two spaces behind it. */
void print_cell(const char *text, size_t width);

/* The width of a column that holds `text` too. One very long cell does not widen it without end. */
size_t widened(size_t width, const char *text);

void print_warnings(const char *const *warnings, size_t count);

/* "s", unless there is one. */
const char *plural(uint64_t count);

typedef struct short_text {
    char text[24];
} short_text;

short_text rate_text(double bytes_a_second); /* "26.1 GB/s" */
short_text time_text(double seconds);        /* "21.4 ms", "3.97 s" */

#endif
