/* Text for people. */
#pragma once

#include <stdio.h>

#include "cli.h"

/* These escape terminal control characters, and return the number of characters printed. */
size_t print_bytes(FILE *out, const char *text, size_t size);
size_t print_text(FILE *out, const char *text);
void print_line(FILE *out, const char *text);

/* Prints a table's cell, followed by at least two spaces. */
void print_cell(const char *text, size_t width);

/* `width`, widened to fit `text` unless that is very long. */
size_t column_width(size_t width, const char *text);

void print_warnings(const char *const *warnings, size_t count);

/* "s", unless there is one. */
const char *plural(uint64_t count);

typedef struct short_text {
    char text[24];
} short_text;

short_text rate_text(double bytes_per_second); /* "26.1 GB/s" */
short_text time_text(double seconds);          /* "21.4 ms", "3.97 s" */

/* Drawn only if standard error is a terminal, and only once the work has taken a moment. */
typedef struct progress_bar {
    const char *label;
    double started, drawn_at;
    bool drawn;
} progress_bar;

/* Starts the bar's clock. Erase the bar before printing anything else. */
tl_progress progress_start(progress_bar *bar, const char *label);
void progress_erase(progress_bar *bar);

/* Waits until the transfer ends or the user stops it, with a progress bar. */
tl_status wait_with_progress(tl_transfer *transfer, const char *label, tl_error *error);
