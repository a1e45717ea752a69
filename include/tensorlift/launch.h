/* What to put in a program's environment before it starts, or before it imports PyTorch.
 *
 * These calls set no variable. They query the drivers from a child process, so the caller can
 * still fork afterwards, and a driver that hangs or crashes costs a few seconds at most. */
#ifndef TENSORLIFT_LAUNCH_H
#define TENSORLIFT_LAUNCH_H

#include <tensorlift/device.h>

typedef struct tl_variable {
    const char *name;
    const char *value; /* may be ""; NULL means that the variable must be removed */
} tl_variable;

typedef struct tl_device_environment {
    const tl_device_info *device;
    const tl_variable *const *variables;
    size_t count;
} tl_device_environment;

/* The changes to this process's variables under which a program sees only the device that `name` selects, as device 0
 * of CUDA, HIP, llama.cpp and stable-diffusion.cpp. `name` is as in tl_device_find; "cpu" hides every GPU. Release
 * the result with tl_free. */
TL_API tl_status tl_device_isolate(const char *name, tl_device_environment **environment, tl_error *error);

/* Whether PyTorch should use CUDA's stream-ordered allocator, backend:cudaMallocAsync. */
typedef enum tl_allocator_mode {
    TL_ALLOCATOR_DEFAULT = 0, /* TENSORLIFT_ALLOCATOR ("auto", "force" or "off"), then auto */
    TL_ALLOCATOR_AUTO = 1,  /* where the program is known to work with it, the GPUs support it and nothing conflicts */
    TL_ALLOCATOR_FORCE = 2, /* in any case, with a warning if something conflicts */
    TL_ALLOCATOR_OFF = 3,   /* change nothing */
} tl_allocator_mode;

typedef struct tl_allocator_options {
    size_t size;
    tl_allocator_mode mode;
    bool torch_imported;        /* PyTorch has read its variables already, so that setting one is too late */
    const char *const *command; /* a program to start, from its name to a NULL; or NULL if the caller asks for itself */
} tl_allocator_options;

typedef struct tl_allocator_advice {
    bool set;             /* the caller should set `variable` to `value` */
    bool enabled;         /* the stream-ordered allocator is then in use, by this advice or by the user's own setting */
    const char *variable; /* the one that PyTorch will read: "PYTORCH_CUDA_ALLOC_CONF" */
    const char *value;    /* with the user's own settings kept; its present value, or "", unless `set` */
    const char *reason;   /* one line */
    const char *warning;  /* one line, or "" */
} tl_allocator_advice;

/* Decides from this process's variables, so apply tl_device_isolate's first. Of commands, auto accepts only ComfyUI and
 * the Stable Diffusion web UIs, which it knows by their files, as seen from the working folder. A missing or broken
 * driver is a reason, not an error. Release the advice with tl_free. */
TL_API tl_status tl_allocator_advise(const tl_allocator_options *options, tl_allocator_advice **advice,
                                     tl_error *error);

/* For a process with one thread that is about to exec `command`, which runs from the program's name to a NULL. Starts a
 * process that reads into the page cache the checkpoints that the command names or opened last time, and that ends with
 * this one. Set the variable, through which the program reports the files that it opens, and release it with tl_free.
 * It is NULL, and nothing starts, if TENSORLIFT_PREFETCH is "off" or the system is not Linux with its /proc.
 * TL_ERROR_UNSUPPORTED means that the system refused a process. */
TL_API tl_status tl_prefetch_start(const char *const *command, tl_variable **variable, tl_error *error);

#endif
