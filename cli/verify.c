/* tensorlift verify */
#include "json.h"
#include "output.h"
#include "settings.h"
#include "system.h"

static void print_json(const tl_verify_report *report, double seconds) {
    json out = {0};
    json_open(&out, NULL, '{');
    json_bool(&out, "ok", !report->damage_count);
    json_count(&out, "bytes", report->bytes);
    json_number(&out, "seconds", seconds);
    json_open(&out, "files", '[');
    for (size_t i = 0; i < report->file_count; i++) {
        const tl_verified_file *file = report->files[i];
        json_open(&out, NULL, '{');
        json_text(&out, "name", file->name);
        json_count(&out, "bytes", file->bytes);
        json_texts(&out, "checks", file->checks, file->check_count);
        json_bool(&out, "damaged", file->damaged);
        json_close(&out, '}');
    }
    json_close(&out, ']');
    json_open(&out, "damage", '[');
    for (size_t i = 0; i < report->damage_count; i++) {
        const tl_damage *damage = report->damage[i];
        json_open(&out, NULL, '{');
        json_text(&out, "file", damage->file);
        json_text(&out, "message", damage->message);
        json_text(&out, "tensor", damage->tensor);
        json_count(&out, "nans", damage->nans);
        json_count(&out, "infinities", damage->infinities);
        json_close(&out, '}');
    }
    json_close(&out, ']');
    json_texts(&out, "warnings", report->warnings, report->warning_count);
    json_close(&out, '}');
}

static void print_file(const tl_verified_file *file) {
    print_text(stdout, file->name);
    if (file->damaged)
        fputs(": DAMAGED", stdout);
    else if (!file->check_count)
        fputs(": the header and the values are valid, but there is nothing to check its bytes against", stdout);
    for (size_t i = 0; !file->damaged && i < file->check_count; i++) {
        fputs(i ? " and " : ": matches ", stdout);
        print_text(stdout, file->checks[i]);
    }
    putchar('\n');
}

static void print_report(const tl_verify_report *report, double seconds) {
    for (size_t i = 0; i < report->file_count; i++) print_file(report->files[i]);
    for (size_t i = 0; i < report->damage_count; i++) print_line(stdout, report->damage[i]->message);
    if (!report->damage_count)
        printf("Found no damage in %zu file%s, %s, in %s\n", report->file_count, plural(report->file_count),
               tl_size_format(report->bytes).text, time_text(seconds).text);
}

static tl_status verify(tl_engine *engine, const char *source, const char *variant, bool wants_json, tl_error *error) {
    const double start_time = now();
    progress_bar bar;
    const tl_verify_options options = {.size = sizeof options,
                                       .variant = variant,
                                       .interrupt = on_stop,
                                       .progress = progress_start(&bar, "Verifying")};
    tl_verify_report *report;
    const tl_status status = tl_verify(engine, source, &options, &report, error);
    progress_erase(&bar);
    TRY(status);
    (wants_json ? print_json : print_report)(report, now() - start_time);
    fflush(stdout);
    print_warnings(report->warnings, report->warning_count);
    const size_t count = report->damage_count;
    tl_free(report);
    return count ? FAIL(error, TL_ERROR_FORMAT, "the checkpoint is damaged: %zu finding%s", count, plural(count))
                 : TL_OK;
}

tl_status verify_command(char **words, tl_error *error) {
    tl_engine_options settings = {0};
    const char *variant = NULL;
    bool wants_json = false;
    const flag flags[] = {variant_flag(&variant), json_flag(&wants_json), {0}};
    const syntax rules = {
        .command = "verify",
        .operands = "SOURCE",
        .about = "Reads every byte of a checkpoint, and checks it against the hub's or the server's hash, a .sha256\n"
                 "file beside it and a zip's CRCs, and for NaNs and infinities. The exit status is 1 for damage.",
        .min_operands = 1,
        .max_operands = 1,
        .flags = flags,
        .settings = &settings,
    };
    read_command_line(&rules, words);
    tl_engine *engine = NULL;
    tl_status status = start_engine("verify", &settings, &engine, error);
    if (status == TL_OK) status = verify(engine, words[0], variant, wants_json, error);
    tl_engine_destroy(engine);
    return status;
}
