#include "os/platform.h"

#include "os/thread.h"

#ifdef FP_WINDOWS
#include <windows.h>
#else
#include <pthread.h>
#endif

uintptr_t fp_stack_position(void) {
#ifdef __GNUC__
    return (uintptr_t)__builtin_frame_address(0);
#else
    volatile char local = 0;
    return (uintptr_t)&local;
#endif
}

uintptr_t fp_stack_floor(void) {
#if defined(FP_WINDOWS)
    ULONG_PTR low, high;
    GetCurrentThreadStackLimits(&low, &high);
    return low;
#elif defined(__APPLE__)
    pthread_t self = pthread_self();
    return (uintptr_t)pthread_get_stackaddr_np(self) - pthread_get_stacksize_np(self);
#else
#ifdef __linux__
    pthread_attr_t attributes;
    if (pthread_getattr_np(pthread_self(), &attributes) == 0) {
        void *low = NULL;
        size_t size;
        pthread_attr_getstack(&attributes, &low, &size);
        pthread_attr_destroy(&attributes);
        return (uintptr_t)low;
    }
#endif
    return fp_stack_position() - 256 * 1024;
#endif
}

void fp_name_thread(const char *name) {
#if defined(FP_WINDOWS)
    /* Looked up, because some editions do not export it from kernel32. */
    typedef HRESULT(WINAPI * describe)(HANDLE, PCWSTR);
    HMODULE library = GetModuleHandleW(L"kernelbase.dll");
    FARPROC found = library ? GetProcAddress(library, "SetThreadDescription") : NULL;
    wchar_t wide[FP_THREAD_NAME_SIZE + 1];
    if (found && MultiByteToWideChar(CP_UTF8, 0, name, -1, wide, FP_THREAD_NAME_SIZE + 1))
        ((describe)(void (*)(void))found)(GetCurrentThread(), wide);
#elif defined(__APPLE__)
    pthread_setname_np(name);
#elif defined(__linux__) || defined(__FreeBSD__)
    pthread_setname_np(pthread_self(), name);
#else
    (void)name;
#endif
}
