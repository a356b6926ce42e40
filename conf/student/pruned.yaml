# The same as task=prune, or with task=quantize as task.ratio. student.ratio stands for task.ratio.
source: pruned
