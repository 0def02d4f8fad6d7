"""The EPDCluster resource: its fields, and every rule that can be checked without a cluster or the model's files."""

from epd_operator.spec.fields.cluster import GROUP, KIND, PLURAL, VERSION, EPDCluster, Spec
from epd_operator.spec.problems import Problem
from epd_operator.spec.review import Review, review

__all__ = ["GROUP", "KIND", "PLURAL", "VERSION", "EPDCluster", "Problem", "Review", "Spec", "review"]
