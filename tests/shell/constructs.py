"""Statements for the generator and for the comparison with bash.

T, N and A stand for a text, a number and an array. moeconf knows nothing of `says`, which prints
its arguments, or of `fails`, which returns its argument.
"""

FILES = {
    "job.env": "# sizes\nN1=5\n\nS2=beta\n",
    "quoted.env": "export S1='a b'\nN2=\"12\"\n",
    "four.txt": "4\n",
    "list.txt": "a  b\n\nc,d,e\n last",
    "inner.sh": 'echo "${N1:-none}-$1-$#"\nexit 3\n',
    **dict.fromkeys(["shard1", "shard2", "shard3"], ""),
}

FOLLOWED = r"""
N=3; export N=2 T=$N
export $(grep -v '^#' job.env | xargs)
export $(cat job.env | grep -Ev '^\s*(#|$)' | sed 's/5/6/')
set -a; . ./quoted.env; set +a
eval "$(sed -e '/^#/d' -e '/^$/d' -e 's/^/export /' job.env)"
source <(grep = job.env)
source /dev/stdin <<< 'N=11'
cat <<< $((N=1)) > /dev/null; (cat) <<< $((N+=2)) > /dev/null; < four.txt > out$((N=3))
: <<< $((N=1)); read T <<< $((N+=2)); { cat; } <<< $((N*=2)) > /dev/null; > out$((N++))
unset T; cat four.txt > ${T:=out}; train "$T"; echo > ${T:=out}
keep() { :; }; keep <<< $((N=4)); ((1)) > out$((N++)); N=9 : <<< $((N++))
N=2; N=5 read T <<< $N; v=$N eval 'T+=$v' <<< $((N=7))
echo a > out; v=$(cat out) eval 'T=$v' > out
echo a > out; [[ -n a ]] > out; T=$(cat out)
cat four.txt {N}> out > /dev/null
while IFS== read -r k v; do [[ $k =~ ^[A-Z] ]] && export "$k=$v"; done < job.env
while read -r line || [ -n "$line" ]; do A+=("$line"); done < list.txt
while read -r N; do :; done < <(seq 3); N=${N:-9}
seq 3 | while read -r N; do T=lost; done
{ read T; read -r _; IFS=, read -r k v; } < list.txt; train "$k" "$v"
IFS=, read -ra A <<< 'a,,b c,'
IFS=': ' read -r T v <<< ' a : b: c ' && train "$v"
read -r -d '' T <<< $'a\n b '; train $?
exec 3< list.txt; read -u 3 T; read -r v <&3; exec 3<&-; train "$v"
mapfile -t A < list.txt
readarray A <<< "$N"
N=$(<four.txt)
N=$(cat four.txt)
N=$(echo 0,1,2 | tr ',' '\n' | wc -l)
N=$(echo 0,1,2 | awk -F, '{print NF}')
N=$(wc -w < list.txt)
N=$(grep -c . list.txt)
N=$(echo "2 * (3 + 4) / 3" | bc)
N=$(expr 7 % 4)
T=$(head -n 3 list.txt | tail -1 | cut -d, -f2-)
T=$(echo Ab-C | tr 'A-Z-' 'a-z_')
T=$(echo 'a  b' | tr -s ' ' | tr -d a)
T=$(echo v1.25 | sed -E 's/v([0-9]+)\.([0-9]+)/\2-\1&/')
T=$(sed -n 's/^N1=//p' job.env)
T=$(echo -e "a\nb\tc\0101")
T=$(echo -n a; echo -E 'b\n')
T=$(printf '%5s|%-3d|%b|%.2s\n' a 7 'x\ty' long)
T=$(printf '%q ' "a b" '$c' '' "d'e")
T=$'\x41\101\e'
T=$(seq -s, 2 2 7)
echo "N=7" > made.env; echo "T=x" >> made.env; source made.env
cat > made.env <<< "T='$N'"; . made.env
{ echo N=1; echo N=8; } | tee made.env > /dev/null; source made.env
cp job.env made.env; sed -i 's/=5/=9/' made.env; source made.env
rm -f made.env; [ -f made.env ] || T=gone
f=$(mktemp -p .); echo N=13 > "$f"; source "$f"
mkdir -p out && cd out && T=$(basename "$PWD") && cd ..
add() { local -n r=$1; r+=(by ref); }; add A
declare -n ref=N; ref=21; T=${!ref}; unset -n ref
low() { local -l v=BiG; local -u w=$v; local -i n=2*3; n+=1; T=$v$w$n; }; low
keep() { local -r c=1; declare -g T=global$c; }; keep
v=N; printf -v "$v" %d 6; T=${!v}
v='A[@]'; train "${!v}"
three() { return 3; }; three; N=$?
three() { return 259; }; three || N=$?
(exit 7) && T=no || N=$?
T=$(exit 4); N=$?
! true; N=$?
[ a -eq 1 ] 2>/dev/null; N=$?
set -o pipefail; false | true || N=33; set +o pipefail
false | true; N=$?
T=$(set -e; echo a; false; echo b)
(set -e; false; train never); N=$?
(set -e; false || train kept; ! true; false && :; train too)
shopt -s lastpipe; echo 14 | read N; shopt -u lastpipe
shopt -s nocasematch; [[ ABC == a* ]] && N=15; shopt -u nocasematch
set +f; A=(shard?); set -f
set +f; shopt -s nullglob; A=(none? shard[12]); shopt -u nullglob; set -f
set +f; train [0]*1+[1]*5 a.b=[1,2] Et*4; set -f
log() { echo choosing; } >&2; get() { log; echo 4; }; N=$(get)
T=$({ echo a; echo b >&2; } 2>&1)
T=$( (echo a) > /dev/null; echo b 2>&1 >/dev/null; echo c)
T=$(for v in a b; do echo $v; done > /dev/null; echo c)
export N1; T=$(bash inner.sh x y); N=$?
T=$(env -i N1=2 "$(command -v bash)" inner.sh 2>&1 || true); T=fixed
go() { echo "go $1"; }; T=$(bash -c "$(declare -f go); go on")
go() { echo exported; }; export -f go; T=$(bash -c go)
T=$(bash -s a <<< 'echo $1')
T=$(echo 4 | xargs -I{} echo a{}b)
T=$(printf '"a b" c\nd' | xargs -n 2)
declare -A m=([one]=1 [two]=2 [three]=3); m[four]=4; train "${!m[@]}" "${m[@]}"
b=([5]=x y [2]=z); train "${!b[@]}" "${b[@]:3}" "${b[-1]}"
b=(a b c); unset 'b[1]'; train "${b[@]}" ${#b[@]}
v=$(IFS=-; w=${A[*]}; echo "x$w"); train "$v"
train {a..e..2} "${N@Q}" "${S3@U}"
opts() { local OPTIND o; while getopts ab:c o; do train $o ${OPTARG:-}; done; }; opts -ac -b1 -b 2 z
for v in 1 2; do for w in a b; do train $v$w; continue 2; done; done
command export T=through; builtin cd .
v=export; $v N=17
for v in; do N=27; done
IFS=', '; a='x ' b=',y,' c=',z'; A=($a$b$c); unset IFS
declare -A m=([c d]=2); m[a b]=1; v='a b'; T=${m[$v]}${#m[@]}
strict() { local -; set -e; }; strict; false; N=18
case $N in *) ;; esac; N=$?
""".strip().splitlines()

NOT_FOLLOWED = r"""
(set -u; : $nobody) 2> /dev/null || N=0
(: "${nobody:?}") 2> /dev/null || N=0
command cat <<< $((N=1)) > /dev/null; command echo > out$((N+=2))
$(says cat) <<< $((N=1)) > /dev/null; $(says echo) > out$((N+=2))
unset T; v=$(<${T:=four.txt})
N=$(says 5)
T=$(says 'a b')
T+=" $(says c)"
A=($(says p q r))
A+=("$(says 's t')" u)
b=(x $(says y z) w); N=${#b[@]}; T=${b[2]}; b[1]=v; train "${b[@]}"
set -- $(says a b c); shift
fails 1 && N=4
fails 0 && T=yes || T=no
fails 2; N=$?
if fails 1; then A=(--a 1 --b); else A=(--a 2 --c); fi
if fails 0; then pick() { N=1; }; else pick() { N=2; }; fi; pick
one() { fails 0 && local N; N=40; }; one
one() { fails 1 || return; local T=inner; }; one
set_a() { N=41; }; set_b() { N=42; }; set_$(says b)
set_a() { N=43; }; $(says set_a)
eval "$(says N=6)"
eval "$(says T)=7"
export $(says N=8)
declare "$(says T)=named"
unset $(says S4); S4=${S4-gone}
read -r $(says T) <<< word
printf -v "$(says N)" 9
source <(says N=10)
says N=12 > made.env; source made.env
echo N=1 > made.env; perl -pi -e s/1/2/ made.env; source made.env
echo N=1 > made.env; fails 0 && echo N=2 >> made.env; source made.env
echo N=1 > made.env; echo N=2 > "$(says .)/made.env"; source made.env
ln -sf job.env linked.env; source linked.env
read -r T v <<< "$(says a b c)"
read -n 2 T <<< abcd
read T <<< 'a\ b'
mapfile -t -s 1 A < list.txt
while read -r v; do N=$((N + 1)); done < <(says a; says b)
a=0 b=0 c=0; for v in $(says 1 2 3 4); do a=$b; b=$c; c=1; done; N=$a
n=0; while true; do n=$((n + 1)); [ $n = 4 ] && T=late; fails $((n < 5)) && break; done
n=0; until fails $((n < 3)); do n=$((n + 1)); done; N=$n
declare -n ref=$(says N); ref=19; unset -n ref
cap() { local -c v=abc; T=$v; }; cap
trap 'N=22' ERR; false; trap - ERR
trap 'T=debug' DEBUG; :; trap - DEBUG
trap 'N=23' USR1; kill -USR1 $BASHPID; trap - USR1
T=$(trap 'echo last' EXIT; echo first)
shopt -s expand_aliases; alias bump='N=24'; eval bump
(set -k; train a; T=$N; train $T)
(set +B; v=$(echo {a,b}); train $v)
T=$(set -e; fails 1; echo b)
set -o pipefail; fails 3 | true; N=$?; set +o pipefail
false | true; N=${PIPESTATUS[0]}
set +f; touch new1 new2; A=(new?); set -f
set +f; A=(*/none*.bin); set -f
cd /no/such/folder 2>/dev/null || N=25; cd "$START"
T=$(echo b a | tr ' ' '\n' | sort | head -1)
T=${S3/a/[&]}
T=${S3^^[a-d]}
T=$(printf '%x %.1f' 255 2)
[[ $(says ab) =~ a(b) ]]; T=${BASH_REMATCH[1]}
v=$(says ''); T=${v:-empty}${v:+full}
(( N = $(says 3) + 1 ))
b=(1 2); (( b[$(says 1)] = 5 )); N=${b[1]}
declare -A m=([a]=1); fails 0 && m[b]=2; N=${#m[@]}; T=${m[b]:-none}
fails 0 && export N2; T=$(bash -c 'echo ${N2:-unset}')
name() { T=$FUNCNAME; }; name
N=$((RANDOM * 0))
keep() { export N=9; }; N=1 keep
T=$(sh -c 'echo "a\nb"')
exec {v}> made.env; echo N=26 >&$v; source made.env
v=$(says); b=(x $v); train $(echo x $v)y "${b[@]}"z y$(echo $v x)
""".strip().splitlines()
