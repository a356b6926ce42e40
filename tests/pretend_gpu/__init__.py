"""A machine with two pretend GPUs, on which whole jobs run unchanged and with no hardware.

``memory`` holds the values, ``kernels`` applies CUDA's and NCCL's rules to each operator,
``cudnn`` has the rule for recurrent layers, ``autocast`` has CUDA's casts, ``runtime`` makes
PyTorch's Python side report CUDA, and ``workers`` has the processes that tests run in.
"""
