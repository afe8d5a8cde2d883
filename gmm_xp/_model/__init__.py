"""Immutable model types and their algebra, with no passes over the data and no host transfers.

Axis letters: g data sets, B models, k components, d features, n rows, m rows of one block. Models
are grouped by data set, so each data set has B / g consecutive models.
"""
