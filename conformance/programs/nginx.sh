# nginx serves a file from workers that run as www-data.
echo page >/var/www/html/index.html
sed -i '/listen \[::\]/d' /etc/nginx/sites-available/default
service nginx start >&2
wait_for curl --fail http://127.0.0.1/
curl --silent http://127.0.0.1/
ps -o user= -C nginx | sort -u
