/* Chooses the implementation. Sources in os/ and poller/ include this before anything else.
 * Defining FP_PORTABLE gives Linux the code that macOS and the BSDs run. */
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
#endif

#endif
