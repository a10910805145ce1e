#pragma once

#ifdef FLOAT16
typedef _Float16 __half;
#endif
