source: fashion
name: teacher
pretrained: true
