#include "os/event.h"

#include "os/windows/win32.h"

tl_status os_event_create(os_event *event, tl_error *error) {
    HANDLE made = CreateEventW(NULL, TRUE, FALSE, NULL);
    if (!made) return os_file_error(error, last_cause(), "make", "an event");
    *event = (os_event){(intptr_t)made, (intptr_t)made};
    return TL_OK;
}

void os_event_set(const os_event *event) {
    SetEvent((HANDLE)event->writable);
}

void os_event_destroy(const os_event *event) {
    CloseHandle((HANDLE)event->readable);
}
