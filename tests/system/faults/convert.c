/* Converting: the destination is whole or absent, and nothing else is left beside it. */
#include <stdio.h>
#include <sys/stat.h>

#include "system/faults/inject.h"
#include "system/faults/model.h"

enum { TO_FILE, TO_FOLDER, TO_EMPTY_FOLDER, TO_TLPACK, SHARDS_TO_TLPACK, SHARD_SIZE = 1070000, SOURCE_FILES = 3 };

static unsigned published;

/* An attempt needs a new name once one has appeared. */
static path destination(const run *self, unsigned attempt) {
    char name[64];
    text_print(name, sizeof name, "out/%u%s", attempt, self->scenario->variant == TO_FILE ? ".safetensors" : "");
    return path_in(self, name);
}

static void write_text(const run *self, const char *name, const char *text) {
    FILE *file = fopen(path_in(self, name).text, "w");
    require(file && fputs(text, file) >= 0 && fclose(file) == 0, "cannot write %s", name);
}

static void make_parent(const run *self) {
    require(mkdir(path_in(self, "out").text, 0700) == 0, "cannot make a folder");
}

static void make_source(const run *self) {
    tl_error error;
    make_parent(self);
    require_ok(tl_convert(self->engine, model_source(self).text, path_in(self, "in").text, NULL, NULL, &error));
    write_text(self, "in/config.json", "{\"dtype\": \"bfloat16\"}");
    write_text(self, "in/merges.txt", "a b");
    for (unsigned i = 0; i < 2 && self->scenario->variant == TO_EMPTY_FOLDER; i++)
        require(mkdir(destination(self, i).text, 0700) == 0, "cannot make a folder");
}

static tl_status convert(const run *self, tl_error *error) {
    const tl_convert_options options = {.size = sizeof options,
                                        .dtype = self->scenario->variant == TO_TLPACK ? TL_DTYPE_STORED : TL_DTYPE_F32,
                                        .compress = self->scenario->variant == TO_TLPACK,
                                        .shard_size = self->scenario->variant == TO_FOLDER ? SHARD_SIZE : 0};
    return tl_convert(self->engine, path_in(self, "in").text, destination(self, published).text, &options, NULL, error);
}

/* With no cast, so that a .tlpack's or a shard's own bytes are kept. */
static tl_status convert_published(const run *self, tl_error *error) {
    const tl_convert_options options = {.size = sizeof options,
                                        .compress = self->scenario->variant == SHARDS_TO_TLPACK};
    return tl_convert(self->engine, model_source(self).text, destination(self, published).text, &options, NULL, error);
}

static void inspect(const run *self, tl_status outcome) {
    static const size_t files[] = {
        [TO_FILE] = 1, [TO_FOLDER] = 5, [TO_EMPTY_FOLDER] = 3, [TO_TLPACK] = 3, [SHARDS_TO_TLPACK] = 3};
    tl_error error;
    tl_device *cpu;
    model_version found = OLD;
    require_ok(tl_device_open(self->engine, "cpu", &cpu, &error));
    const tl_status status = model_load(self->engine, cpu, destination(self, published).text, NULL, &found, &error);
    require(status == TL_OK || (status == TL_ERROR_NOT_FOUND && outcome != TL_OK), "there is no whole checkpoint: %s",
            error.message);
    published += status == TL_OK;

    /* Removing a folder takes memory and a listing. Without them, it goes with the next attempt. */
    const bool cannot_list = outcome == TL_ERROR_MEMORY || inject_struck("opendir") || inject_struck("readdir64") ||
                             inject_struck("lstat64");
    if (inject_struck("remove") || (outcome != TL_OK && cannot_list && self->scenario->variant != TO_FILE)) return;
    const size_t expected =
        (self->scenario->prepare == make_source ? SOURCE_FILES : 0) + published * files[self->scenario->variant];
    require_soon(files_like(self, "*") == expected, "there are %zu files, not %zu", files_like(self, "*"), expected);
}

#define CONVERTING .prepare = make_source, .attempt = convert, .inspect = inspect
#define PUBLISHED .full = true, .prepare = make_parent, .attempt = convert_published, .inspect = inspect

const scenario convert_scenarios[] = {
    {"convert/file", "cpu", "shards", TO_FILE, .reaches = "fallocate64", CONVERTING},
    {"convert/folder", "cpu", "model.safetensors", TO_FOLDER, .reaches = "rename", CONVERTING},
    {"convert/empty-folder", "cpu", "model.safetensors", TO_EMPTY_FOLDER, .reaches = "rename", CONVERTING},
    {"convert/tlpack", "cpu", "model.safetensors", TO_TLPACK, .reaches = "ftruncate64", CONVERTING},
    {"convert/pack-shards", "cpu", "shards", SHARDS_TO_TLPACK, .reaches = "ftruncate64", PUBLISHED},
    {"convert/restore", "cpu", "model.tlpack", TO_FILE, .reaches = "fallocate64", PUBLISHED},
    {"convert/pytorch", "cpu", "model.pt", TO_FILE, .reaches = "fallocate64", PUBLISHED},
    {"convert/http", "cpu", "http:model.gguf", TO_FILE, .reaches = "curl_multi_perform", PUBLISHED},
    {0},
};
