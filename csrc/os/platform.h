/* Chooses the implementation. Sources in os/ and poller/ include this before anything else.
 * Defining FP_PORTABLE gives Linux the code that macOS and the BSDs run, except for two parts that
 * have their own switches: FP_WORD_LOCK, and FP_KQUEUE, which needs a library there. */
#ifndef FP_OS_PLATFORM_H
#define FP_OS_PLATFORM_H

#if defined(_WIN32)
#define FP_WINDOWS 1
#ifndef WIN32_LEAN_AND_MEAN
#define WIN32_LEAN_AND_MEAN
#endif
#else
#define FP_POSIX 1
#if defined(__linux__) && !defined(_GNU_SOURCE)
#define _GNU_SOURCE
#endif
#if defined(__linux__) && !defined(FP_PORTABLE)
#define FP_LINUX 1
#endif
#if defined(__APPLE__) || defined(__FreeBSD__) || defined(__OpenBSD__) || defined(__NetBSD__) ||   \
    defined(__DragonFly__)
#define FP_KQUEUE 1
#endif
#if defined(__FreeBSD__) || defined(__OpenBSD__)
#define FP_WORD_LOCK 1
#endif
#endif

#endif
