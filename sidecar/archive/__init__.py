"""The offline tool that removes duplicates from stored files. The server never imports it.

`find` lists the folders, and `workers` hands each one to `folder.process`. That function reads the files through
`formats`, writes and checks the new files with `rewrite`, and puts them in place with `commit`.
"""
