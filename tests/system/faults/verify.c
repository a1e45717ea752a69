/* Verifying: no fault but a read error is a finding, and none hides damage, or silently drops a local hash. */
#include <stdio.h>
#include <string.h>

#include "system/faults/model.h"

enum { SOUND, WRONG_HASH };

static tl_status verify_source(const run *self, const char *source, tl_error *error) {
    tl_verify_report *report;
    TRY(tl_verify(self->engine, source, NULL, &report, error));
    for (size_t i = 0; i < report->damage_count; i++) {
        if (strncmp(report->damage[i]->message, "cannot ", strlen("cannot ")) != 0) continue;
        *error = (tl_error){.code = TL_ERROR_IO};
        snprintf(error->message, sizeof error->message, "%s", report->damage[i]->message);
        tl_free(report);
        return TL_ERROR_IO;
    }
    const size_t expected = self->scenario->variant == WRONG_HASH;
    require(report->damage_count == expected, "%zu findings: %s", report->damage_count,
            report->damage_count ? report->damage[0]->message : "");
    tl_free(report);
    return TL_OK;
}

static tl_status verify(const run *self, tl_error *error) {
    return verify_source(self, model_source(self).text, error);
}

/* Its tensor is at an odd offset, so values are cut between reads. */
static void write_with_wrong_hash(const run *self) {
    static const char header[] = "{\"w\":{\"dtype\":\"F32\",\"shape\":[400000],\"data_offsets\":[0,1600000]}}";
    FILE *file = fopen(path_in(self, "m.safetensors").text, "wb"), *sum = fopen(path_in(self, "m.sha256").text, "w");
    require(file && sum, "cannot create the files");
    fwrite(&(uint64_t){sizeof header - 1}, sizeof(uint64_t), 1, file);
    fputs(header, file);
    for (size_t i = 0; i < 1600000; i++) fputc(1, file);
    fprintf(sum, "%064d\n", 0);
    require(!fclose(file) && !fclose(sum), "cannot write the files");
}

static tl_status verify_own(const run *self, tl_error *error) {
    return verify_source(self, path_in(self, "m.safetensors").text, error);
}

const scenario verify_scenarios[] = {
    {"verify/shards", "cpu", "shards", .reaches = "realpath", .attempt = verify},
    {"verify/http", "cpu", "http:model.gguf", .reaches = "calloc", .attempt = verify},
    {"verify/pytorch", "cpu", "model.pt", .full = true, .reaches = "pread", .attempt = verify},
    {"verify/tlpack", "cpu", "model.tlpack", .full = true, .reaches = "pread", .attempt = verify},
    {"verify/wrong-hash", "cpu", .variant = WRONG_HASH, .reaches = "pread", .prepare = write_with_wrong_hash,
     .attempt = verify_own},
    {0},
};
