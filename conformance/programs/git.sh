# git commits, clones, repacks and checks a repository.
export GIT_{AUTHOR,COMMITTER}_{NAME=name,EMAIL=name@example.com,DATE=2020-01-01T00:00:00Z}
git init --quiet --initial-branch main origin
seq 1000 >origin/file
git -C origin add file
git -C origin commit --quiet --message first
git clone --quiet origin clone
git -C clone gc --quiet
git -C clone fsck
git -C clone log --format='%H %s'
