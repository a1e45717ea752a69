/* Starting and ending a child process. */
#include <stdlib.h>

#include "os/windows/win32.h"

/* Without a list, a child would get every handle that any thread of the host has made inheritable. */
static int create_process(const wchar_t *program, wchar_t *line, HANDLE *handles, bool as_output,
                          PROCESS_INFORMATION *process) {
    STARTUPINFOEXW start = {.StartupInfo = {.cb = sizeof start,
                                            .dwFlags = STARTF_USESTDHANDLES | STARTF_FORCEOFFFEEDBACK,
                                            .hStdInput = handles[1],
                                            .hStdOutput = handles[!as_output],
                                            .hStdError = handles[1]}};
    SIZE_T size = 0;
    InitializeProcThreadAttributeList(NULL, 1, 0, &size);
    LPPROC_THREAD_ATTRIBUTE_LIST list = start.lpAttributeList = malloc(size);
    int cause = list ? outcome(InitializeProcThreadAttributeList(list, 1, 0, &size)) : ENOMEM;
    if (!cause) {
        const DWORD flags = EXTENDED_STARTUPINFO_PRESENT | CREATE_SUSPENDED | DETACHED_PROCESS;
        cause =
            outcome(UpdateProcThreadAttribute(list, 0, PROC_THREAD_ATTRIBUTE_HANDLE_LIST, handles, 2 * sizeof *handles,
                                              NULL, NULL) &&
                    CreateProcessW(program, line, NULL, NULL, TRUE, flags, NULL, NULL, &start.StartupInfo, process));
        DeleteProcThreadAttributeList(list);
    }
    free(list);
    return cause;
}

/* NULL where jobs are forbidden; the child may then outlive this process. */
static HANDLE tie_to_this_process(HANDLE process) {
    JOBOBJECT_EXTENDED_LIMIT_INFORMATION limits = {.BasicLimitInformation.LimitFlags =
                                                       JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE};
    HANDLE job = CreateJobObjectW(NULL, NULL);
    if (job && SetInformationJobObject(job, JobObjectExtendedLimitInformation, &limits, sizeof limits))
        AssignProcessToJobObject(job, process);
    return job;
}

static bool make_inheritable(HANDLE handle) {
    return SetHandleInformation(handle, HANDLE_FLAG_INHERIT, HANDLE_FLAG_INHERIT);
}

int child_start(const char *program, const char *command_line, HANDLE given, bool as_output, child *started) {
    HANDLE nowhere;
    int cause = handle_open("NUL", GENERIC_READ | GENERIC_WRITE, 0, &nowhere);
    if (cause) return cause;
    wchar_t *wide_program = wide_from(program), *line = wide_from(command_line);
    PROCESS_INFORMATION process = {0};
    cause = outcome(wide_program && line && make_inheritable(given) && make_inheritable(nowhere));
    if (!cause) cause = create_process(wide_program, line, (HANDLE[]){given, nowhere}, as_output, &process);
    if (!cause) {
        *started = (child){process.hProcess, tie_to_this_process(process.hProcess)};
        ResumeThread(process.hThread);
        CloseHandle(process.hThread);
    }
    free(wide_program);
    free(line);
    CloseHandle(nowhere);
    return cause;
}

/* One that is stuck inside the kernel does not die at once, and is left behind. */
void child_end(child *self) {
    if (TerminateProcess(self->process, 1)) WaitForSingleObject(self->process, 250);
    CloseHandle(self->process);
    if (self->job) CloseHandle(self->job);
}
