#define _FILE_OFFSET_BITS 64
#include "os/platform.h"

#include "os/file.h"

#ifdef FP_WINDOWS

#include <windows.h>

int fp_file_duplicate(fp_file file, fp_file *copy) {
    HANDLE process = GetCurrentProcess(), handle;
    if (!DuplicateHandle(process, (HANDLE)file, process, &handle, 0, FALSE, DUPLICATE_SAME_ACCESS))
        return (int)GetLastError();
    *copy = (fp_file)handle;
    return FP_OK;
}

int fp_file_read(fp_file file, uint64_t offset, char *data, size_t size, size_t *done) {
    OVERLAPPED place = {.Offset = (DWORD)offset, .OffsetHigh = (DWORD)(offset >> 32)};
    DWORD count = 0;
    DWORD error = ReadFile((HANDLE)file, data, (DWORD)size, &count, &place) ? 0 : GetLastError();
    /* The handle may have been opened for overlapped use. */
    if (error == ERROR_IO_PENDING)
        error = GetOverlappedResult((HANDLE)file, &place, &count, TRUE) ? 0 : GetLastError();
    *done = count;
    return error == ERROR_HANDLE_EOF ? FP_OK : (int)error;
}

void fp_file_close(fp_file file) { CloseHandle((HANDLE)file); }

#else

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

int fp_file_duplicate(fp_file file, fp_file *copy) {
    *copy = fcntl((int)file, F_DUPFD_CLOEXEC, 0);
    return *copy < 0 ? errno : FP_OK;
}

int fp_file_read(fp_file file, uint64_t offset, char *data, size_t size, size_t *done) {
    ssize_t count;
    do
        count = pread((int)file, data, size, (off_t)offset);
    while (count < 0 && errno == EINTR);
    *done = count < 0 ? 0 : (size_t)count;
    return count < 0 ? errno : FP_OK;
}

void fp_file_close(fp_file file) { close((int)file); }

#endif
