"""The offline tool that removes duplicates from stored files. The server never imports it.

`find` lists the folders, `workers` shares them out and `folder` takes each one through `lock`, `rewrite`, `verify`
and `swap`. What a row is, and when two are the same, is the business of a `format.Format`.
"""
