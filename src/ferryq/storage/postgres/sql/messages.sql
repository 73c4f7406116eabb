-- The hot path. Most of it lives in functions.sql.

-- name: insert_many
copy {schema}.ferryq_messages (<columns>) from stdin (format binary)

-- name: insert_each
insert into {schema}.ferryq_messages (<columns>) values (<values>)

-- name: heads
select * from {schema}.ferryq_heads(%(queue)s, %(kinds)s, %(depth)s)

-- name: claim
select {columns} from {schema}.ferryq_claim(
    %(token)s, %(worker)s, %(revision)s, %(queue)s, %(takes)s, %(kinds)s,
    %(limit)s, %(byte_limit)s, %(durable)s
)

-- name: acknowledge
select {schema}.ferryq_acknowledge(%(seqs)s, %(claims)s)

-- name: acknowledge_all
-- It travels with the commit, which only an error can stop.
select case when {schema}.ferryq_acknowledge(%(seqs)s, %(claims)s) < %(count)s::integer
    then {schema}.ferryq_refuse_lost_claim() end

-- name: tenants
-- Each step is one probe of the index, however many messages a tenant has.
with recursive tenants (name, place) as (
    select (
        select tenant from {schema}.ferryq_messages
        where state = {ready} and queue = %(queue)s and priority = %(priority)s
            and tenant >= %(first)s
        order by tenant limit 1
    ), 1
    union all
    select (
        select tenant from {schema}.ferryq_messages
        where state = {ready} and queue = %(queue)s and priority = %(priority)s
            and tenant > name
        order by tenant limit 1
    ), place + 1
    from tenants where name is not null and place < %(most)s
)
select name from tenants where name is not null order by place

-- name: tenants_by_kind
-- Only the index by kind fits "state <=".
with recursive tenants (name, place) as (
    select (
        select min((
            select tenant from {schema}.ferryq_messages
            where state <= {ready} and queue = %(queue)s and kind = kinds.value
                and priority = %(priority)s and tenant >= %(first)s
            order by tenant limit 1
        )) from unnest(%(kinds)s::text[]) as kinds (value)
    ), 1
    union all
    select (
        select min((
            select tenant from {schema}.ferryq_messages
            where state <= {ready} and queue = %(queue)s and kind = kinds.value
                and priority = %(priority)s and tenant > name
            order by tenant limit 1
        )) from unnest(%(kinds)s::text[]) as kinds (value)
    ), place + 1
    from tenants where name is not null and place < %(most)s
)
select name from tenants where name is not null order by place

-- name: oldest_of_tenants
with recursive tenants (name, place) as (
    select (
        select tenant from {schema}.ferryq_messages
        where state = {ready} and queue = %(queue)s and priority = %(priority)s
        order by tenant limit 1
    ), 1
    union all
    select (
        select tenant from {schema}.ferryq_messages
        where state = {ready} and queue = %(queue)s and priority = %(priority)s
            and tenant > name
        order by tenant limit 1
    ), place + 1
    from tenants where name is not null and place < %(most)s
)
-- Given "tenant =", the order would be by seq alone, which invites the primary key.
select min((
    select ready_at from {schema}.ferryq_messages
    where state = {ready} and queue = %(queue)s and priority = %(priority)s and tenant >= name
    order by tenant, seq limit 1
)) from tenants
