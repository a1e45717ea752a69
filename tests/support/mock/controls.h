/* How a test steers the mock CUDA and HIP drivers. C tests get this table from support/mock.h; a command or
 * a Python process takes the folder BUILD/tests/standin in LD_LIBRARY_PATH, and uses the variables.
 *
 * Settings, as MOCK_CUDA_NAME or MOCK_HIP_NAME, or through `set`:
 *   DEVICES  cards in order, such as "h100,gtx1650"; see cards.c. "" is none. By default "h100", or "rx7600xt"
 *   MEMORY   bytes on each card
 *   VERSION  what the driver calls itself; 13000 by default
 *   DELAY    the most microseconds that a copy takes; 200 by default
 *   COMPILE  the microseconds that compiling a module takes, while other calls go on; 0 by default
 *   FAIL     CALL[:N[:RESULT]],...  The Nth call from now fails, or every one if N is 0 or missing. CALL is a symbol
 *            without its _v2; RESULT is a number (999 by default), "hang" or "crash".
 *            "cuMemHostRegister,cuMemHostAlloc" refuses pinning. 700 is sticky: it stops the copies under way, and
 *            all further work gives it too
 *   WSL      1 plays CUDA under WSL2, where the GPU knows registered memory by another address. A batched copy to or
 *            from such memory is accepted, and then gives that 700
 *   LOG      a file that gets a line for each call, "context N" for each context, and "leaked N" at a normal exit
 *
 * A copy moves its bytes only when something waits for it or polls after its delay, so a buffer that is reused too
 * early gives wrong bytes every time. Device addresses fault on the host. What a real driver would refuse gets its
 * error; what would be undefined there, such as freeing memory under a copy, aborts with a message.
 *
 * A kernel runs as late as a copy does, and counts as "pending". Loading a module waits for every held stream. */
#ifndef TESTS_MOCK_CONTROLS_H
#define TESTS_MOCK_CONTROLS_H

#include <stdbool.h>
#include <stddef.h>

/* Python's tests find these by their places, so a new one goes last. */
typedef struct mock_driver {
    void (*set)(const char *name, const char *value); /* NULL restores the default */
    void (*reset)(void);                              /* restores every default, and zeroes the counts of calls */

    /* Calls of a symbol, or: "contexts" ever created, "copies" made, "unpinned" copies made, "pending" copies,
     * "allocated" device bytes, "pinned" host bytes, "live" handles and allocations, "current" contexts on this
     * thread (on HIP, its device's number). */
    size_t (*count)(const char *name);

    /* A stream of the caller's. In `hold` and `capture`, NULL is the default stream. */
    void *(*stream_create)(int device);
    void (*stream_destroy)(void *stream);
    void (*hold)(void *stream, bool busy); /* keeps it busy, as a long kernel would */
    void (*capture)(void *stream, bool capturing);
    void (*pause)(bool paused); /* no copy on any stream finishes */

    /* The host's view of a range of device memory, as it is now; NULL unless it lies inside one allocation. */
    unsigned char *(*peek)(const void *address, size_t size);

    /* For a mock library on top of the driver: aborts unless this thread may allocate and wait for copies. */
    void (*synchronise)(void);

    /* `judge` sees each call's symbol first, and returns 0 to let it run, or else its result. */
    void (*intercept)(int (*judge)(const char *symbol));
} mock_driver;

#endif
