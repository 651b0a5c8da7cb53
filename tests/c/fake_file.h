/* Files whose descriptor is their size, and whose bytes follow from their offsets.
 * It is linked in place of os/file.c. */
#ifndef FAKE_FILE_H
#define FAKE_FILE_H

#include "check.h"
#include "os/file.h"

static int open_files;

static char file_byte(uint64_t offset) { return (char)('A' + offset % 26); }

int fp_file_duplicate(fp_file file, fp_file *copy) {
    open_files++;
    *copy = file;
    return FP_OK;
}

int fp_file_read(fp_file file, uint64_t offset, char *data, size_t size, size_t *done) {
    CHECK(open_files && size);
    for (*done = 0; *done < size && *done < 5 && offset < (uint64_t)file;)
        data[(*done)++] = file_byte(offset++);
    return FP_OK;
}

void fp_file_close(fp_file file) { CHECK(open_files--); }

#endif
