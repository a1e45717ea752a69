#include "output.h"

#include <math.h>
#include <stdarg.h>
#include <string.h>

#include "system.h"

void set_error(tl_error *error, tl_status code, const char *format, ...) {
    char message[sizeof error->message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    tl_text_redact(message);
    tl_text_escape(error->message, sizeof error->message, message, strlen(message));
    error->code = code;
}

static bool is_continuation_byte(char byte) {
    return (byte & 0xC0) == 0x80;
}

/* With `out` NULL it only counts. */
size_t print_bytes(FILE *out, const char *text, size_t size) {
    enum { STEP = 256, MAX_TAIL = 3, MAX_ESCAPE = 4 }; /* for each byte */
    size_t characters = 0;
    while (size) {
        size_t step = size < STEP ? size : STEP;
        while (step < size && step < STEP + MAX_TAIL && is_continuation_byte(text[step])) step++;

        char safe[(STEP + MAX_TAIL) * MAX_ESCAPE + 1];
        tl_text_escape(safe, sizeof safe, text, step);
        if (out) fputs(safe, out);
        for (const char *byte = safe; *byte; byte++) characters += !is_continuation_byte(*byte);
        text += step;
        size -= step;
    }
    return characters;
}

size_t print_text(FILE *out, const char *text) {
    return print_bytes(out, text, strlen(text));
}

void print_line(FILE *out, const char *text) {
    print_text(out, text);
    fputc('\n', out);
}

void print_cell(const char *text, size_t width) {
    const size_t used = print_text(stdout, text);
    printf("%*s  ", used < width ? (int)(width - used) : 0, "");
}

size_t column_width(size_t width, const char *text) {
    enum { MAX_WIDTH = 80 };
    const size_t needed = print_text(NULL, text);
    return needed > width && needed <= MAX_WIDTH ? needed : width;
}

void print_warnings(const char *const *warnings, size_t count) {
    for (size_t i = 0; i < count; i++) {
        fputs("warning: ", stderr);
        print_line(stderr, warnings[i]);
    }
}

const char *plural(uint64_t count) {
    return count == 1 ? "" : "s";
}

short_text rate_text(double bytes_per_second) {
    short_text out;
    const uint64_t rate = isfinite(bytes_per_second) ? (uint64_t)bytes_per_second : 0;
    snprintf(out.text, sizeof out.text, "%s/s", tl_size_format(rate).text);
    return out;
}

short_text time_text(double seconds) {
    const bool brief = seconds < 0.9995;
    const double value = brief ? seconds * 1000 : seconds;
    short_text out;
    snprintf(out.text, sizeof out.text, "%.*f %s", value < 9.995 ? 2 : value < 99.95, value, brief ? "ms" : "s");
    return out;
}

static bool check_stop(void *unused) {
    (void)unused;
    return stop_asked();
}

const tl_interrupt on_stop = {.check = check_stop};

static const double REDRAW_SECONDS = 0.1;

static void draw_progress(progress_bar *self, uint64_t done, uint64_t total, double seconds) {
    static const char filled[] = "==============================";
    const unsigned columns = terminal_columns();
    if (!columns) return;
    const double fraction = total ? (double)done / (double)total : 0;
    const double rate = seconds > 0 ? (double)done / seconds : 0;

    char left[32] = "", figures[96], line[160];
    if (rate > 0) snprintf(left, sizeof left, ", %.0f s left", (double)(total - done) / rate);
    snprintf(figures, sizeof figures, "%3d%% %s of %s, %s%s", (int)(fraction * 100), tl_size_format(done).text,
             tl_size_format(total).text, rate_text(rate).text, left);

    const int bar = columns >= 100 ? (int)sizeof filled - 1 : columns >= 80 ? 20 : 8;
    snprintf(line, sizeof line, "%s [%-*.*s] %s", self->label, bar, (int)(fraction * bar), filled, figures);
    fprintf(stderr, "\r%.*s\033[K", (int)columns - 1, line); /* a line that wrapped could not be redrawn */
    self->drawn = true;
}

static void report_progress(void *context, uint64_t done, uint64_t total) {
    progress_bar *self = context;
    const double time = now();
    if (time - self->drawn_at < REDRAW_SECONDS) return;
    self->drawn_at = time;
    draw_progress(self, done, total, time - self->started);
}

tl_progress progress_start(progress_bar *bar, const char *label) {
    const double time = now();
    *bar = (progress_bar){.label = label, .started = time, .drawn_at = time};
    return (tl_progress){.report = report_progress, .context = bar};
}

void progress_erase(progress_bar *bar) {
    if (bar->drawn) fputs("\r\033[K", stderr);
    bar->drawn = false;
}

tl_status wait_with_progress(tl_transfer *transfer, const char *label, tl_error *error) {
    progress_bar bar = {.label = label};
    tl_status status;
    while ((status = tl_transfer_wait(transfer, REDRAW_SECONDS, error)) == TL_PENDING) {
        if (stop_asked()) tl_transfer_cancel(transfer);
        tl_stats *stats;
        if (!terminal_columns() || tl_transfer_stats(transfer, &stats, NULL) != TL_OK) continue;
        draw_progress(&bar, stats->bytes, stats->bytes_queued, stats->seconds);
        tl_free(stats);
    }
    progress_erase(&bar);
    return status;
}
