FROM localhost:1/sandkit-base:1
COPY link-to-file /followed
COPY link-to-tree /followed-tree
COPY link-to-tree/sub/ /through/
COPY absolute-link /from-the-context
COPY ../file.txt /clamped
