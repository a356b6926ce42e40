source: fashion
name: student
pretrained: false
