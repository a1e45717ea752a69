/* tensorlift doctor */
#include <string.h>

#include "json.h"
#include "output.h"
#include "settings.h"

static void print_models_as_json(json *out, const tl_diagnosis *diagnosis) {
    json_open(out, "models", '[');
    for (size_t i = 0; i < diagnosis->model_count; i++) {
        const tl_model_estimate *model = diagnosis->models[i];
        json_open(out, NULL, '{');
        json_text(out, "path", model->path);
        json_text(out, "kind", model->kind);
        json_text(out, "name", model->name);
        json_count(out, "bytes", model->bytes);
        json_text(out, "placement", model->placement);
        json_measured(out, "estimated_load_seconds", model->load_seconds);
        json_measured(out, "estimated_step_seconds", model->step_seconds);
        json_close(out, '}');
    }
    json_close(out, ']');
}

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
    if (diagnosis->models) print_models_as_json(&out, diagnosis);
    json_close(&out, '}');
}

/* Scripts key on the topics in the JSON, so only the text has the plainer labels. */
static const char *label(const tl_finding *finding) {
    if (!strcmp(finding->topic, "link")) return "bandwidth";
    return strcmp(finding->topic, "processors") ? finding->topic : "CPU cores";
}

static short_text estimate_text(double seconds) {
    return seconds > 0 ? time_text(seconds) : seconds < 0 ? (short_text){"?"} : (short_text){"-"};
}

static void print_models(const tl_diagnosis *diagnosis) {
    static const struct {
        const char *placement, *meaning;
    } legend[] = {
        {"offloads", "ComfyUI keeps it in RAM, and copies a part to the GPU at each step"},
        {"streams", "the node pack reads a part from the file at each step (GGUF: with the Stream nodes)"},
    };
    puts("Estimates from measured rates, for each model alone. A step takes at least the time shown.");
    printf("%10s  %-10s  %10s  %9s  model\n", "size", "placement", "first load", "each step");
    for (size_t i = 0; i < diagnosis->model_count; i++) {
        const tl_model_estimate *model = diagnosis->models[i];
        printf("%10s  %-10s  %10s  %9s  %s/%s\n", tl_size_format(model->bytes).text, model->placement,
               estimate_text(model->load_seconds).text, estimate_text(model->step_seconds).text, model->kind,
               model->name);
    }
    for (size_t entry = 0; entry < COUNT_OF(legend); entry++) {
        bool used = false;
        for (size_t i = 0; i < diagnosis->model_count; i++)
            used |= !strcmp(diagnosis->models[i]->placement, legend[entry].placement);
        if (used) printf("%s: %s.\n", legend[entry].placement, legend[entry].meaning);
    }
    putchar('\n');
}

static void print_report(const tl_diagnosis *diagnosis) {
    if (diagnosis->model_count) print_models(diagnosis);
    printf("Verdict: %s\nFix: %s\n", diagnosis->bottleneck->text, diagnosis->bottleneck->fix);
    if (diagnosis->expected_seconds >= 0)
        printf("Load time at best: %s\n", time_text(diagnosis->expected_seconds).text);
    puts("\nEvidence");
    size_t width = 0;
    for (size_t i = 0; i < diagnosis->finding_count; i++) width = column_width(width, label(diagnosis->findings[i]));
    for (size_t i = 0; i < diagnosis->finding_count; i++) {
        const tl_finding *finding = diagnosis->findings[i];
        printf("  %-*s  %s\n", (int)width, label(finding), finding->text);
        if (*finding->fix) printf("  %*s  -> %s\n", (int)width, "", finding->fix);
    }
}

tl_status doctor_command(char **words, tl_error *error) {
    tl_engine_options settings = {0};
    tl_diagnosis_options request = {.size = sizeof request, .settings = &settings};
    bool wants_json = false;
    const flag flags[] = {device_flag(&request.device), variant_flag(&request.variant), json_flag(&wants_json), {0}};
    const syntax rules = {
        .command = "doctor",
        .operands = "[SOURCE]",
        .about = "Finds the bottleneck of loading SOURCE, the fix and the expected load time, within 5 seconds.\n"
                 "Given ComfyUI's folder, it estimates which models fit, which will stream, and how fast.\n"
                 "Without SOURCE it checks the machine alone. It leaves the page cache as it is.",
        .max_operands = 1,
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
