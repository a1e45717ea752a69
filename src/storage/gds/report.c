#include "storage/gds/report.h"

#include "base/arena.h"
#include "storage/gds/conditions.h"
#include "storage/gds/cufile.h"

static void pack_report(parcel *out, const void *from) {
    const gds_verdict *verdict = from;
    gds_report *report = parcel_add(out, NULL, sizeof *report);
    const gds_finding **conditions = parcel_add(out, NULL, verdict->count * sizeof *conditions);
    for (size_t i = 0; i < verdict->count; i++) {
        const gds_condition *ours = &verdict->conditions[i];
        gds_finding theirs = {.name = ours->name, .met = ours->met, .fix = ours->fix};
        theirs.finding = parcel_text(out, ours->finding);
        const gds_finding *added = parcel_add(out, &theirs, sizeof theirs);
        if (conditions) conditions[i] = added;
    }
    if (report)
        *report = (gds_report){.conditions = conditions, .count = verdict->count, .met = !gds_first_unmet(verdict)};
}

static void judge_library(const os_gds_machine *machine, gds_verdict *verdict) {
    if (machine->other_system || machine->wsl) return;
    const cufile_api *cufile;
    tl_error why;
    const bool loaded = cufile_load(&cufile, &why) == TL_OK;
    const bool counts = loaded && cufile->GetStatsL3;
    gds_verdict_add(verdict, "library", counts, CUFILE_INSTALL, "%s",
                    counts   ? "cuFile is installed"
                    : loaded ? CUFILE_NO_COUNTERS
                             : why.message);
}

tl_status gds_examine(const char *path, gds_report **report, tl_error *error) {
    os_gds_machine machine;
    os_gds_volume volume;
    os_gds_machine_now(&machine);
    if (path) {
        os_file_facts facts = {0};
        const int cause = os_path_facts(path, &facts);
        if (cause) return os_file_error(error, cause, "examine", path);
        os_gds_volume_of(facts.device, &volume);
    }
    gds_verdict verdict = gds_judge(&machine, path ? &volume : NULL);
    judge_library(&machine, &verdict);
    *report = parcel_pack(pack_report, &verdict);
    return *report ? TL_OK : OUT_OF_MEMORY(error);
}
