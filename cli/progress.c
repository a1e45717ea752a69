#include "progress.h"

#include "output.h"
#include "system.h"

static const double REDRAW_SECONDS = 0.1;

static void draw(const tl_stats *stats, const char *doing, unsigned columns) {
    static const char filled[] = "==============================";
    const double share = stats->bytes_queued ? (double)stats->bytes / (double)stats->bytes_queued : 0;
    const double rate = stats->seconds > 0 ? (double)stats->bytes / stats->seconds : 0;

    char left[32] = "", figures[96], line[160];
    if (rate > 0) snprintf(left, sizeof left, ", %.0f s left", (double)(stats->bytes_queued - stats->bytes) / rate);
    snprintf(figures, sizeof figures, "%3d%% %s of %s, %s%s", (int)(share * 100), tl_size_format(stats->bytes).text,
             tl_size_format(stats->bytes_queued).text, rate_text(rate).text, left);

    const int bar = columns >= 100 ? (int)sizeof filled - 1 : columns >= 80 ? 20 : 8;
    snprintf(line, sizeof line, "%s [%-*.*s] %s", doing, bar, (int)(share * bar), filled, figures);
    fprintf(stderr, "\r%.*s\033[K", (int)columns - 1, line); /* a line that wrapped could not be redrawn */
}

tl_status wait_with_progress(tl_transfer *transfer, const char *doing, tl_error *error) {
    bool drawn = false;
    tl_status status;
    while ((status = tl_transfer_wait(transfer, REDRAW_SECONDS, error)) == TL_PENDING) {
        if (stop_asked()) tl_transfer_cancel(transfer);
        const unsigned columns = terminal_columns();
        tl_stats *stats;
        if (!columns || tl_transfer_stats(transfer, &stats, NULL) != TL_OK) continue;
        draw(stats, doing, columns);
        tl_free(stats);
        drawn = true;
    }
    if (drawn) fputs("\r\033[K", stderr);
    return status;
}
