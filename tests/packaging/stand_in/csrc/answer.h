#pragma once

#define ANSWER 42

long answer();
