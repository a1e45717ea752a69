/* Errors, handles and text: what every other header needs. */
#ifndef TENSORLIFT_BASE_H
#define TENSORLIFT_BASE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define TL_VERSION "0.1.0"

#if !defined(_WIN32)
#define TL_VISIBLE __attribute__((visibility("default")))
#elif defined(TL_BUILDING_DLL)
#define TL_VISIBLE __declspec(dllexport)
#else
#define TL_VISIBLE
#endif

#ifdef __cplusplus
#define TL_API extern "C" TL_VISIBLE
#else
#define TL_API extern TL_VISIBLE
#endif

/* Ignoring a tl_status is a compiler warning. Cast the call to void to do so on purpose. */
#if defined(__clang__)
#define TL_NODISCARD __attribute__((warn_unused_result))
#elif defined(__cplusplus) ? __cplusplus >= 201703L : __GNUC__ >= 11 && !defined(__STRICT_ANSI__)
#define TL_NODISCARD [[nodiscard]]
#else
#define TL_NODISCARD
#endif

/* For a wait with no time limit. */
#define TL_FOREVER (-1.0)

/* For an option that should be no bytes at all, since 0 asks for its default. */
#define TL_NO_BYTES UINT64_C(1)

typedef struct tl_engine tl_engine;
typedef struct tl_device tl_device;
typedef struct tl_transfer tl_transfer;

typedef enum TL_NODISCARD tl_status {
    TL_OK = 0,
    TL_PENDING = 1,            /* no failure: a wait ran out of time while the work goes on */
    TL_ERROR_ARGUMENT = 2,     /* the call or a setting is wrong */
    TL_ERROR_NOT_FOUND = 3,    /* no such file, object or device */
    TL_ERROR_PERMISSION = 4,   /* it exists, and this user may not have it */
    TL_ERROR_FORMAT = 5,       /* no whole checkpoint */
    TL_ERROR_UNSUPPORTED = 6,  /* a fair request that this machine, file or build cannot meet */
    TL_ERROR_CHANGED = 7,      /* a file changed between its header and its last byte */
    TL_ERROR_IO = 8,           /* storage or the network failed */
    TL_ERROR_NO_SPACE = 9,     /* a disk or a quota is full */
    TL_ERROR_MEMORY = 10,      /* host memory, or another resource of the process, ran out */
    TL_ERROR_DEVICE = 11,      /* a GPU or its driver failed */
    TL_ERROR_DEVICE_FULL = 12, /* a GPU's memory ran out */
    TL_ERROR_TIMEOUT = 13,     /* storage stopped answering */
    TL_ERROR_CANCELLED = 14,
    TL_ERROR_FORKED = 15, /* the handle, or the GPU driver, belongs to the parent of this process */
} tl_status;

typedef struct tl_error {
    tl_status code;
    char message[2044]; /* names the thing, the cause and the way out; safe to print on a terminal */
} tl_error;

/* Lets a blocking call be stopped. `check` runs on the calling thread about 20 times a second; once it returns true,
 * the call ends with TL_ERROR_CANCELLED. */
typedef struct tl_interrupt {
    bool (*check)(void *context);
    void *context;
} tl_interrupt;

/* Follows a blocking call. `report` runs on the calling thread up to about 20 times a second, with counts of bytes. */
typedef struct tl_progress {
    void (*report)(void *context, uint64_t done, uint64_t total);
    void *context;
} tl_progress;

/* The version of the library in use. */
TL_API const char *tl_version(void);

/* Releases memory that a function's comment tells the caller to free. Accepts NULL. */
TL_API void tl_free(void *memory);

/* Reads a size as people type it: "4096", "8GiB", "8 GB", "8g", "0.5T". "GB" is decimal; "GiB" and "G" are binary. */
TL_API tl_status tl_size_parse(const char *text, uint64_t *bytes, tl_error *error);

typedef struct tl_size_text {
    char text[16];
} tl_size_text;

/* Writes a size in decimal units to three digits: "4.98 GB". */
TL_API tl_size_text tl_size_format(uint64_t bytes);

/* Copies `size` bytes of `text`, with control characters, direction overrides and invalid UTF-8 written as escapes,
 * so that a name from a file cannot drive a terminal. Like snprintf, it cuts the result to `capacity`, terminates it
 * and returns the uncut length. */
TL_API size_t tl_text_escape(char *out, size_t capacity, const char *text, size_t size);

/* Replaces the user, password and query of every URL in `text` with "...", even where the URL is mistyped. The text
 * never grows. Errors and warnings have been through this already. */
TL_API void tl_text_redact(char *text);

#endif
