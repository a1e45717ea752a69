#include "doctor/notes.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/arithmetic.h"
#include "base/text.h"

__attribute__((format(PRINTF_STYLE, 4, 0))) static void fill(note *self, const char *topic, const char *fix,
                                                             const char *format, va_list arguments) {
    char text[sizeof self->text];
    vsnprintf(text, sizeof text, format, arguments);
    text_print(self->topic, sizeof self->topic, "%s", topic);
    tl_text_escape(self->text, sizeof self->text, text, strlen(text));
    tl_text_escape(self->fix, sizeof self->fix, fix, strlen(fix));
}

void note_set(note *self, const char *topic, const char *fix, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fill(self, topic, fix, format, arguments);
    va_end(arguments);
}

void notes_add(notes *self, const char *topic, const char *fix, const char *format, ...) {
    if (self->count == COUNT_OF(self->items)) return;
    va_list arguments;
    va_start(arguments, format);
    fill(&self->items[self->count++], topic, fix, format, arguments);
    va_end(arguments);
}

void notes_append(notes *self, const notes *more) {
    for (size_t i = 0; i < more->count && self->count < COUNT_OF(self->items); i++)
        self->items[self->count++] = more->items[i];
}

figure rate_figure(double bytes_a_second) {
    figure out;
    text_print(out.text, sizeof out.text, "%s/s", tl_size_format((uint64_t)bytes_a_second).text);
    return out;
}

figure time_figure(double seconds) {
    const long tenths = lround(seconds * 10); /* by hand, since printf's decimal point follows the host's locale */
    figure out;
    if (seconds < 1)
        text_print(out.text, sizeof out.text, "%.0f ms", ceil(seconds * 1000));
    else
        text_print(out.text, sizeof out.text, "%ld.%ld s", tenths / 10, tenths % 10);
    return out;
}
