"""Generating on the CPU with compiled code, which runs a whole token in one call.

| module | job |
| --- | --- |
| `layers` | fixed matrices in fp32, 16 bits or int8, and the linear layers that hold them |
| `families`, `step` | GPT-2 and the Llama family as a list of blocks, and the step through it |
| `library` | has the code compiled, and runs it on torch's threads |
| `machine_code` | the compiled code as a file in the cache |
| `structs` | what the compiled code is told |
| `vectors`, `kernels`, `build` | the Numba code. Only the compiler's own process imports these |

Activations are fp32 throughout, so the compiled code and torch differ only in rounding.
"""
