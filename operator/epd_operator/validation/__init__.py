"""This package checks a resource: first its shape, then the rules that span fields, then its rendered pods."""
