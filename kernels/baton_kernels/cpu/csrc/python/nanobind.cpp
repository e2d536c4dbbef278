// nanobind's run-time library, which its users compile for themselves.
#include <nb_combined.cpp>
