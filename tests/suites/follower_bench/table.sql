create table items(id integer primary key, name text, price real);
create index by_name on items(name);
with recursive numbers(n) as (select 1 union all select n + 1 from numbers where n < @n)
insert into items select n, printf('item %x', n * 2654435761 % 100003), n * 0.37 from numbers;
select substr(name, 1, 7), count(*), avg(price) from items group by 1 order by 3 desc limit 5;
