from collections import namedtuple

ParamMeta = namedtuple("ParamMeta", "name dtype shape")
WeightSource = object
