#include "answer.h"

long answer() { return ANSWER; }
