source: folder
data: null # the run folder of a task=invert, whose images stand in for synthesis
