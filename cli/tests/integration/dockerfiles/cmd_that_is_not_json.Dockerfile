FROM localhost:1/sandkit-base:1
CMD ['single', 'quotes']
