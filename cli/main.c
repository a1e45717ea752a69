#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "cli.h"
#include "flags.h"
#include "system.h"

static const struct command {
    const char *name;
    command_function *run;
    const char *summary;
} commands[] = {
    {"load", load_command, "load a checkpoint onto a device, and say how fast it went"},
    {"inspect", inspect_command, "list a checkpoint's tensors and metadata, from its headers alone"},
    {"convert", convert_command, "rewrite a checkpoint as safetensors: cast, filtered, sharded or merged"},
    {"verify", verify_command, "read every byte of a checkpoint, and report any damage"},
    {"cache", cache_command, "fill, list or empty the local cache of remote models"},
    {"kv", kv_command, "count, trim or verify the entries of a KV store"},
    {"devices", devices_command, "list the GPUs, and the names that --device takes"},
    {"doctor", doctor_command, "explain why a load is slow, and how to fix it"},
    {"bench", bench_command, "compare load throughput with this machine's peak bandwidth"},
    {"run", run_command, "run an unchanged program, with its model loads going through Tensorlift"},
    {"comfyui", comfyui_command, "add the node pack to ComfyUI, or remove it"},
};

static void print_help(FILE *out) {
    fputs("Tensorlift moves tensors between storage and GPUs.\n\nusage: tensorlift COMMAND [FLAGS]\n\ncommands:\n",
          out);
    for (size_t i = 0; i < COUNT_OF(commands); i++) fprintf(out, "  %-10s%s\n", commands[i].name, commands[i].summary);
    fputs("\nflags:\n"
          "  --list-devices  the same as `devices`\n"
          "  --version       print the version\n"
          "  --help          print this; after a command, describe that command\n",
          out);
}

static command_function *find_command(const char *name) {
    if (strcmp(name, "--list-devices") == 0) return devices_command;
    for (size_t i = 0; i < COUNT_OF(commands); i++)
        if (strcmp(name, commands[i].name) == 0) return commands[i].run;
    for (size_t i = 0; i < COUNT_OF(commands); i++)
        if (is_typo_of(name, strlen(name), commands[i].name))
            wrong_usage(NULL, "there is no command \"%s\". Did you mean %s?", name, commands[i].name);
    wrong_usage(NULL, "there is no command \"%s\"", name);
}

static tl_status dispatch(char **words, tl_error *error) {
    const bool wants_help = strcmp(words[0], "help") == 0 || is_help_flag(words[0]);
    if (wants_help && words[1]) return find_command(words[1])((char *[]){"--help", NULL}, error);
    if (wants_help)
        print_help(stdout);
    else if (strcmp(words[0], "--version") == 0)
        printf("tensorlift %s\n", tl_version());
    else
        return find_command(words[0])(words + 1, error);
    return TL_OK;
}

static tl_status flush_results(tl_error *error) {
    errno = EIO;
    if (fflush(stdout) == 0 && !ferror(stdout)) return TL_OK;
    return FAIL(error, TL_ERROR_IO, "cannot write to standard output: %s", strerror(errno));
}

int main(int count, char **words) {
    prepare_terminal();
    if (count < 2) {
        print_help(stderr);
        return EXIT_USAGE;
    }
    tl_error error;
    tl_status status = dispatch(words + 1, &error);
    if (status == TL_OK) status = flush_results(&error);
    stop_if_asked();
    if (status != TL_OK) fprintf(stderr, "error: %s\n", error.message);
    return status != TL_OK;
}
