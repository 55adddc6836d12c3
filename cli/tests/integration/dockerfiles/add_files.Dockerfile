FROM localhost:1/sandkit-base:1
ADD file.txt tree /added/
ADD --chown=app --chmod=600 script.sh /owned
ADD not-a-tar.gz /
