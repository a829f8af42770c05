#pragma once

#include <c10/util/Exception.h>

#define EXPECT(condition) TORCH_CHECK(condition, __FILE__, ":", __LINE__, ": " #condition)
