/* tensorlift doctor */
#include "json.h"
#include "output.h"
#include "settings.h"

static void print_json(const tl_diagnosis *diagnosis) {
    json out = {0};
    json_open(&out, NULL, '{');
    json_open(&out, "findings", '[');
    for (size_t i = 0; i < diagnosis->finding_count; i++) {
        const tl_finding *finding = diagnosis->findings[i];
        json_open(&out, NULL, '{');
        json_text(&out, "topic", finding->topic);
        json_text(&out, "text", finding->text);
        json_text(&out, "fix", *finding->fix ? finding->fix : NULL);
        json_close(&out, '}');
    }
    json_close(&out, ']');
    json_measured(&out, "cached", diagnosis->cached);
    json_measured(&out, "storage_rate", diagnosis->storage_rate);
    json_measured(&out, "link_rate", diagnosis->link_rate);
    json_text(&out, "bottleneck", diagnosis->bottleneck->topic);
    json_text(&out, "reason", diagnosis->bottleneck->text);
    json_measured(&out, "expected_seconds", diagnosis->expected_seconds);
    json_text(&out, "fix", diagnosis->bottleneck->fix);
    json_close(&out, '}');
}

static void print_report(const tl_diagnosis *diagnosis) {
    size_t width = 0;
    for (size_t i = 0; i < diagnosis->finding_count; i++) width = widened(width, diagnosis->findings[i]->topic);
    for (size_t i = 0; i < diagnosis->finding_count; i++) {
        const tl_finding *finding = diagnosis->findings[i];
        print_cell(finding->topic, width);
        puts(finding->text);
        if (*finding->fix) printf("%*s  -> %s\n", (int)width, "", finding->fix);
    }
    const double seconds = diagnosis->expected_seconds;
    printf("\nBottleneck: %s: %s\n", diagnosis->bottleneck->topic, diagnosis->bottleneck->text);
    printf("Expected load time: %s\n", seconds < 0 ? "not known" : time_text(seconds).text);
    printf("Fix: %s\n", diagnosis->bottleneck->fix);
}

tl_status doctor_command(char **words, tl_error *error) {
    tl_engine_options settings = {0};
    tl_diagnosis_options request = {.size = sizeof request, .settings = &settings};
    bool wants_json = false;
    const flag flags[] = {device_flag(&request.device), variant_flag(&request.variant), json_flag(&wants_json), {0}};
    const syntax rules = {
        .command = "doctor",
        .operands = "[SOURCE]",
        .about = "Says within five seconds what this machine can do, what would hold a load of SOURCE back, how long\n"
                 "that load would take, and the fix. It leaves the page cache as it is.",
        .most = 1,
        .flags = flags,
        .settings = &settings,
    };
    read_command_line(&rules, words);
    TRY(check_settings(rules.command, &settings, error));
    request.source = words[0];

    /* Ctrl-C is left to end this process at once: it holds nothing, and its children end with it. */
    tl_diagnosis *diagnosis;
    TRY(tl_diagnose(&request, &diagnosis, error));
    (wants_json ? print_json : print_report)(diagnosis);
    tl_free(diagnosis);
    return TL_OK;
}
