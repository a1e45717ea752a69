#include "os/program.h"

#include <stdlib.h>
#include <string.h>

#include "base/arithmetic.h"
#include "os/thread.h"
#include "os/windows/win32.h"

/* A program splits its own command line. Backslashes are special only in front of a quotation mark. */
static void add_quoted(builder *line, const char *word) {
    builder_print(line, "%s\"", line->size ? " " : "");
    for (;; word++) {
        const size_t slashes = strspn(word, "\\");
        builder_add(line, word, slashes);
        if (!word[slashes] || word[slashes] == '"') builder_add(line, word, slashes);
        word += slashes;
        if (!*word) break;
        builder_print(line, "%s%c", *word == '"' ? "\\" : "", *word);
    }
    builder_add(line, "\"", 1);
}

static char *find_program(const char *name) {
    char *file = text_format("%s%s", name, text_ends_with_any_case(name, ".exe") ? "" : ".exe");
    if (!file || strpbrk(file, "/\\")) return file;
    char *found = find_on_path(file);
    free(file);
    return found;
}

static int spawn(const char *const *arguments, HANDLE output, child *started) {
    builder line = {0};
    for (const char *const *word = arguments; *word; word++) add_quoted(&line, *word);
    char *program = find_program(arguments[0]);
    const int cause = line.failed ? ENOMEM : program ? child_start(program, line.bytes, output, true, started) : ENOENT;
    free(program);
    builder_release(&line);
    return cause;
}

static int collect(HANDLE input, bool (*stop)(void *), void *context, builder *output) {
    while (!stop(context)) {
        char bytes[4096];
        DWORD waiting, got = 0;
        if (!PeekNamedPipe(input, NULL, 0, NULL, &waiting, NULL)) return output->failed ? ENOMEM : 0;
        if (!waiting)
            os_sleep(0.02);
        else if (!ReadFile(input, bytes, (DWORD)smaller(waiting, sizeof bytes), &got, NULL))
            return last_cause();
        builder_add(output, bytes, got);
    }
    return ECANCELED;
}

int os_program_run(const char *const *arguments, bool (*stop)(void *), void *context, builder *output) {
    HANDLE reading, writing;
    if (!CreatePipe(&reading, &writing, NULL, 0)) return last_cause();
    child started;
    int cause = spawn(arguments, writing, &started);
    CloseHandle(writing);
    if (!cause) {
        cause = collect(reading, stop, context, output);
        child_end(&started);
    }
    CloseHandle(reading);
    return cause;
}

void os_keep_from_programs(int descriptor) {
    SetHandleInformation(LongToHandle(descriptor), HANDLE_FLAG_INHERIT, 0);
}
