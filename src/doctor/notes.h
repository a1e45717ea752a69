/* Findings as they are collected. Of a fixed size, so that a child process can hand them back. */
#ifndef TL_DOCTOR_NOTES_H
#define TL_DOCTOR_NOTES_H

#include "base/error.h"

typedef struct note {
    char topic[32], text[1024], fix[512];
} note;

/* Zeroed, it is empty. */
typedef struct notes {
    note items[48];
    size_t count;
} notes;

/* Both escape the text. A full list stays as it is. */
void note_set(note *self, const char *topic, const char *fix, const char *format, ...) PRINTF_LIKE(4);
void notes_add(notes *self, const char *topic, const char *fix, const char *format, ...) PRINTF_LIKE(4);

void notes_append(notes *self, const notes *more);

typedef struct figure {
    char text[24];
} figure;

figure rate_figure(double bytes_a_second); /* "26.1 GB/s" */
figure time_figure(double seconds);        /* "21 ms", "4.0 s" */

#endif
