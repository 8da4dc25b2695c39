#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef void Task(const void *job, int64_t index);

// Runs the task for every index below `count`; on the calling thread alone unless `is_large`.
void for_each(Task *task, const void *job, int64_t count, bool is_large);
