/* Reading a file at given offsets. Calls return a code from error.h, and never EINTR. */
#ifndef FP_OS_FILE_H
#define FP_OS_FILE_H

#include <stddef.h>
#include <stdint.h>

#include "error.h"

/* Holds a descriptor or a HANDLE. */
typedef intptr_t fp_file;

/* The copy is not inheritable. */
int fp_file_duplicate(fp_file file, fp_file *copy);
/* Success with `*done` at 0 is the end of the file. Only on Windows does its position move. */
int fp_file_read(fp_file file, uint64_t offset, char *data, size_t size, size_t *done);
void fp_file_close(fp_file file);

#endif
