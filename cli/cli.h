/* The commands, and their error handling. */
#pragma once

#include <tensorlift/tensorlift.h>

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

/* To GCC for Windows, `printf` means Microsoft's dialect. */
#ifdef __clang__
#define PRINTF_STYLE printf
#else
#define PRINTF_STYLE gnu_printf
#endif
#define PRINTF_LIKE(format_index) __attribute__((format(PRINTF_STYLE, format_index, (format_index) + 1)))

/* The arguments may point into `error`. The message is escaped, so names may go into it as they are. */
void set_error(tl_error *error, tl_status code, const char *format, ...) PRINTF_LIKE(3);

#define FAIL(error, code, ...) (set_error((error), (code), __VA_ARGS__), (tl_status)(code))
#define OUT_OF_MEMORY(error) FAIL((error), TL_ERROR_MEMORY, "out of host memory")
#define TRY(call)                                                                                                      \
    do {                                                                                                               \
        const tl_status try_status = (call);                                                                           \
        if (try_status != TL_OK) return try_status;                                                                    \
    } while (0)

/* `words` is what follows the command's name, and ends with NULL. A failure is printed, and gives exit status 1. */
typedef tl_status command_function(char **words, tl_error *error);

command_function load_command, inspect_command, devices_command, doctor_command, bench_command, run_command,
    cache_command, kv_command, comfyui_command, convert_command, verify_command;
