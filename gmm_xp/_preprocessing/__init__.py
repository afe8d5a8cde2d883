"""Analysis of the columns and rows that precedes the default fit."""
